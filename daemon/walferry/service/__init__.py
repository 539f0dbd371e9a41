"""The long-running process around the attempts: retries, signals, HTTP and the lag monitor."""
