"""A user's program as a real model. It takes its own steps, and we choose only where its models rest."""
