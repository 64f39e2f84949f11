package main

import (
	"fmt"
	"math/rand/v2"
	"strings"
)

const alphabet = "abcdefghijklmnopqrstuvwxyz ."

// corpus makes sentences such as "the fox met the owl. the owl thanked the fox. ".
// The second of each pair can only be predicted by looking back at the first.
func corpus(r *rand.Rand, size int) string {
	animals := []string{"fox", "owl", "cat", "bee", "hen", "ram", "eel", "yak"}
	var text strings.Builder
	for text.Len() < size {
		order := r.Perm(len(animals))
		fmt.Fprintf(&text, "the %[1]s met the %[2]s. the %[2]s thanked the %[1]s. ", animals[order[0]], animals[order[1]])
	}
	return text.String()
}

func token(c byte) int { return strings.IndexByte(alphabet, c) }
