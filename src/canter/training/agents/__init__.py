"""From a task and settings to a policy with named parts, and the agent that a run loads as."""
