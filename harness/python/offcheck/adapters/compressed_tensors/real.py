"""What compressed-tensors does not promise of generated models."""

from offcheck.models.generated.kinds import Generated

GENERATED = Generated(
    unpromised={},
)
