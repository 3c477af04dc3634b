"""How our Python processes are born, and how they talk to the launcher."""
