"""The processes that share a job, and how they reach one another."""
