"""Small models whose weights are of today's kinds. docs/reference/generated-models.md describes them."""
