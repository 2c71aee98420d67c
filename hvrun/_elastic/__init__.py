"""The part of the elastic API that needs no framework."""
