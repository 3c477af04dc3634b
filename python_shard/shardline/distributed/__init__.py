"""How the ranks of a tensor parallel group meet, and the collectives between them."""
