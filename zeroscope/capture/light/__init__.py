"""`record --light`: in steady steps, capture steps aside for the length of each forward, backward and step."""
