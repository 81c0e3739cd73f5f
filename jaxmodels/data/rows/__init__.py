"""One row of the user's data, and the forms and dialects that it may take."""
