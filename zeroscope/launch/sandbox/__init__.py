"""The launcher's side of a trial's sandbox: it sets the sandbox up, and reports what it held back."""
