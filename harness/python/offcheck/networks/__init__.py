"""The models that cases describe, as torch modules with exact arithmetic."""
