"""Running a repository on a cluster."""
