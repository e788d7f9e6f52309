"""The PatchAttack paper's agent."""
