"""From float weights and their inputs' statistics to codes."""
