package report

import (
	"crypto/sha256"
	"embed"
	"encoding/base64"
	"html/template"
	"io"
	"strings"
)

//go:embed page
var files embed.FS

// WriteHTML writes the page of the Document.
func (s *Subject) WriteHTML(w io.Writer) error {
	d, err := s.document()
	if err != nil {
		return err
	}
	return d.WriteHTML(w)
}

// WriteHTML writes one page that loads nothing else. The document goes in as
// JSON, and the scripts put its strings in text nodes only. Besides, the page's
// policy lets no script or style apply but its own.
func (d *Document) WriteHTML(w io.Writer) error {
	page, err := template.ParseFS(files, "page/page.html")
	if err != nil {
		return err
	}
	style, err := join("page.css")
	if err != nil {
		return err
	}
	script, err := join("common.js", "graph.js", "steps.js", "memory.js", "mesh.js", "kernels.js", "main.js")
	if err != nil {
		return err
	}
	return page.Execute(w, struct {
		Document *Document
		Style    template.CSS
		Script   template.JS
		Policy   string
	}{d, template.CSS(style), template.JS(script), "default-src 'none'; style-src " + digest(style) + "; script-src " + digest(script)})
}

// join reads files of the page. A browser drops carriage returns before it checks a digest.
func join(names ...string) (string, error) {
	var all strings.Builder
	for _, name := range names {
		text, err := files.ReadFile("page/" + name)
		if err != nil {
			return "", err
		}
		all.Write(text)
	}
	return strings.ReplaceAll(all.String(), "\r", ""), nil
}

func digest(text string) string {
	sum := sha256.Sum256([]byte(text))
	return "'sha256-" + base64.StdEncoding.EncodeToString(sum[:]) + "'"
}
