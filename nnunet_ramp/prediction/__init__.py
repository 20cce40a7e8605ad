"""From new scans and a trained model to masks."""
