"""What comes before the stream: the checks, and taking the lead."""
