"""The links to the workers, and the processes of those that the coordinator starts itself."""
