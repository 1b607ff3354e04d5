"""From a finding to a change of the source."""
