"""One page about some runs: tables, figures and findings."""
