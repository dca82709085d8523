"""The image watermark: pruned channels become gates that detect a patch and write a code vector."""
