"""A trained model apart from its run: what it computes, and how it is stored."""
