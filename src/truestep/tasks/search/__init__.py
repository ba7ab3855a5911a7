"""What embedding models and rerankers share: finding the best passages, and scoring where the positives rank."""
