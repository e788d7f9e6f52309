"""Query accounting: counts, budgets and best results, above the scorer that hides the victim."""
