package worker

// growStack gives a new goroutine the 8 KiB of stack that a job needs. Growing copies and fixes up every frame, so doing
// it once at the start is several times cheaper than twice from deep inside the job.
//
//go:noinline
func growStack(i int) byte {
	var frame [5 << 10]byte
	frame[i] = 1
	return frame[0]
}
