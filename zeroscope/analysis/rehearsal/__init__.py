"""What a rehearsal showed: whether the job resumes, which stages ran, and whether an exception is a fault."""
