"""What a solve gives: the Solution, its policies, files and plots."""
