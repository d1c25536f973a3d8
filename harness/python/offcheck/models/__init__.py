"""Real models: building them small, and the calls that offload and use them.

Whatever a plain script needs is a function at the top of its module, with no state, so that the script can
record its calls, or else hold a copy of it.
"""
