"""Other projects' ways to start a job, over hvrun's launcher."""
