"""The long-running process around the attempts: retries, signals, the lag monitor, HTTP and the page."""
