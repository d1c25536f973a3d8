"""The requests about real models. One model is placed at a time, and the engine compares it with its twin."""
