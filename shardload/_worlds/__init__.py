"""Where ranks run: this process, a process group, or Ray actors."""
