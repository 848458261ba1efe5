"""The command line: arguments in; text and an exit code out. Each command imports its own needs."""
