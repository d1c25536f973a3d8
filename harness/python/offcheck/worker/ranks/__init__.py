"""Cases in several processes. The worker stays alone on the wire, and relays to forks of itself."""
