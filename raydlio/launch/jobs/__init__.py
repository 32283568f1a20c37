"""Ray jobs: submitting a command through a dashboard, and bringing back what it did."""
