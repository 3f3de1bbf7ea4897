"""One decoder layer and cache, shared by the target and the drafters."""
