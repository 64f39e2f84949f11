// Package textfile turns the bytes of a user's file into text.
package textfile

import (
	"fmt"
	"strings"

	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

var newlines = strings.NewReplacer("\r\n", "\n", "\r", "\n")

// Decode reads UTF-8, or what a byte order mark names, and ends every line with "\n".
func Decode(data string) (string, error) {
	text, _, err := transform.String(unicode.BOMOverride(encoding.UTF8Validator), data)
	if text = newlines.Replace(text); err != nil {
		return "", fmt.Errorf("line %d: %w; save the file as UTF-8", 1+strings.Count(text, "\n"), err)
	}
	return text, nil
}
