"""The recipe for the shipped streaming gate. The gate's card gives the commands."""
