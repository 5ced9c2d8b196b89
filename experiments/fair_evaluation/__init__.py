"""ES against GRPO on more than final success. The README says what is compared."""
