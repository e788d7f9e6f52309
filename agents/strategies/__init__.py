"""The built-in search strategies, which `catalogue.AGENTS` names."""
