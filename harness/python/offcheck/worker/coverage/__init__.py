"""`--coverage`: which code counts, a log of what runs of it, and what that leaves."""
