// Reads a large table at random, from goroutines, until the table is in huge pages.
package main

import (
	"fmt"
	"os"
	"strings"
	"time"
)

func hugeKiB() (kib int) {
	text, _ := os.ReadFile("/proc/self/smaps_rollup")
	_, rest, _ := strings.Cut(string(text), "AnonHugePages:")
	fmt.Sscan(rest, &kib)
	return
}

func main() {
	table := make([]uint64, 1<<24)
	for i := range table {
		table[i] = uint64(i)
	}
	results := make(chan bool)
	for end := time.Now().Add(40 * time.Second); hugeKiB() < 120<<10; {
		go func() {
			right := true
			for i, x := 0, uint64(time.Now().UnixNano()); i < 1<<20; i++ {
				x = x*6364136223846793005 + 1
				right = right && table[x>>40] == x>>40
			}
			results <- right
		}()
		if !<-results || time.Now().After(end) {
			os.Exit(1)
		}
	}
}
