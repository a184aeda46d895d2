"""One file for each job that a command does, written as that job's outline."""
