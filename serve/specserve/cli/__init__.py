"""The `specserve` command, and what its subcommands share: the terminal, progress, tables and users' files."""
