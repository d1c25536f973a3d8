"""Small settings for the architectures whose fields are tied together in ways that no name tells."""

from offcheck.wire import Json

# By model type, also of a part. They are written for the first scale: width 32, and 2 heads of 16.
SMALL: dict[str, Json] = {
    "reformer": {"axial_pos_shape": [8, 16], "axial_pos_embds_dim": [16, 16], "hash_seed": 0},
}
