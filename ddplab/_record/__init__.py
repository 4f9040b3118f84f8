"""Inside a rank: hooks that write an event for every call. They add no collective."""
