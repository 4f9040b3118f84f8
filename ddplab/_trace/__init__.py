"""The data that every other part shares: events, the trace they add up to, and findings."""
