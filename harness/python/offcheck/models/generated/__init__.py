"""Small models whose weights are of today's kinds. docs/generated-models.md describes them."""
