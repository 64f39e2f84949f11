package main

import "testing"

func TestItLearns(t *testing.T) {
	if accuracy, err := train(150); err != nil || !(accuracy > 0.9) {
		t.Errorf("accuracy %v, error %v", accuracy, err)
	}
}
