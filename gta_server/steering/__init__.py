"""Methods that reweight the candidates for a token after the gate has fired."""
