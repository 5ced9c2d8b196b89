"""Math and DocVQA agents with a shell: Table 3."""
