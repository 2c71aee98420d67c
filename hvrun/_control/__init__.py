"""How the driver and the ranks talk: authenticated messages, rendezvous and stall checks."""
