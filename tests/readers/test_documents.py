import io
import re
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from zipfile import ZIP_DEFLATED, ZipFile

import docx
import pypdf
import pytest

from colbert_pyserini import BM25Searcher, build_index
from colbert_pyserini.errors import InputError
from colbert_pyserini.lucene.documents import parse_raw_text
from colbert_pyserini.readers import word
from colbert_pyserini.text.markup import MAX_HTML_DEPTH, MAX_TAGS
from colbert_pyserini.trec.documents import read_document_passage

NAMESPACES = {
    "w": "http://schemas.openxmlformats.org/wordprocessingml/2006/main",
    "r": "http://schemas.openxmlformats.org/officeDocument/2006/relationships",
    "m": "http://schemas.openxmlformats.org/officeDocument/2006/math",
    "mc": "http://schemas.openxmlformats.org/markup-compatibility/2006",
    "v": "urn:schemas-microsoft-com:vml",
}


@pytest.fixture
def read_text(tmp_path):
    def read(name, content):
        (path := tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_document_passage(str(path), name).text

    return read


def make_docx(body, namespaces=NAMESPACES, **parts):
    """`parts` maps a root tag to its content. `[text]` stands for a run."""
    declarations = " ".join(f'xmlns:{prefix}="{uri}"' for prefix, uri in namespaces.items())
    with ZipFile(file := io.BytesIO(), "w", ZIP_DEFLATED) as archive:
        for tag, content in {"document": f"<w:body>{body}</w:body>", **parts}.items():
            content = re.sub(r"\[(.*?)\]", r"<w:r><w:t>\1</w:t></w:r>", content)
            archive.writestr(f"word/{tag}.xml", f"<w:{tag} {declarations}>{content}</w:{tag}>")
    return file.getvalue()


def make_run(text, properties):
    return f"<w:r><w:rPr>{properties}</w:rPr><w:t>{text}</w:t></w:r>"


def make_pdf(*page_contents, catalog="", form_content=""):
    """Each page may use the font /F, the image /Image and the form XObject /Form."""

    def make_stream(content, entries=""):
        data = zlib.compress(content.encode()).decode("latin-1")
        return f"<<{entries}/Filter/FlateDecode/Length {len(data)}>>\nstream\n{data}\nendstream"

    kids = " ".join(f"{5 + 2 * number} 0 R" for number in range(len(page_contents)))
    objects = [
        f"<</Type/Catalog/Pages 2 0 R{catalog}>>",
        f"<</Type/Pages/Kids[{kids}]/Count {len(page_contents)}>>",
        make_stream("a", "/Subtype/Image/Width 1/Height 1/BitsPerComponent 8/ColorSpace/DeviceGray"),
        make_stream(form_content, "/Subtype/Form/BBox[0 0 300 200]"),
    ]
    for content in page_contents:
        xobjects = "/Image 3 0 R" * ("/Image" in content) + "/Form 4 0 R" * ("/Form" in content)
        resources = f"<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>/XObject<<{xobjects}>>>>"
        page = f"<</Type/Page/Parent 2 0 R/MediaBox[0 0 300 200]/Resources{resources}/Contents {len(objects) + 2} 0 R>>"
        objects += [page, make_stream(content)]
    pdf, offsets = "%PDF-1.4\n", ""
    for number, content in enumerate(objects, 1):
        offsets += f"{len(pdf):010} 00000 n \n"
        pdf += f"{number} 0 obj\n{content}\nendobj\n"
    table = (
        f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n{offsets}trailer\n<</Root 1 0 R/Size {len(objects) + 1}>>"
    )
    return f"{pdf}{table}\nstartxref\n{len(pdf)}\n%%EOF\n".encode("latin-1")


def draw_lines(*lines):
    return "BT /F 12 Tf 14 TL 20 100 Td " + " T* ".join(f"({line}) Tj" for line in lines) + " ET"


TEXT_BOX = "<w:txbxContent><w:p>[Wear a helmet]</w:p></w:txbxContent>"


@pytest.mark.parametrize(
    ("paragraph", "expected"),
    [
        ("[Step 1----unplug the unit----then open it]", "Step 1----unplug the unit----then open it"),
        ('[&lt;a href="x"&gt;typed&lt;/a&gt; &amp;amp;]', '<a href="x">typed</a> &amp;'),
        ("[Take 2]<w:r><w:noBreakHyphen/></w:r>[4 tablets]", "Take 2\u20114 tablets"),
        ('[5 ]<w:r><w:sym w:font="Symbol" w:char="F06D"/></w:r>[g]', "5 \u03bcg"),
        ("<w:moveFrom>[moved ]</w:moveFrom>[a ]<w:moveTo>[moved]</w:moveTo><w:del>[gone]</w:del>", "a moved"),
        ('[See ]<w:hyperlink r:id="missing">[the wiki]</w:hyperlink>', "See the wiki"),
        ('[By ]<w:fldSimple w:instr="AUTHOR">[Finance]</w:fldSimple>', "By Finance"),
        ("<w:r><w:ruby><w:rt>[でん]</w:rt><w:rubyBase>[電]</w:rubyBase></w:ruby></w:r>[車]", "電車"),
        ('[a]<w:r><w:br w:type="page"/></w:r>[b]<w:r><w:cr/></w:r>[c]<w:r><w:tab/></w:r>[d]', "a\nb\nc d"),
        ("[x = ]<m:oMath><m:f><m:num><m:t>1</m:t></m:num><m:den><m:t>2</m:t></m:den></m:f></m:oMath>", "x = 1 2"),
        (
            f"[Rules]<w:r><mc:AlternateContent><mc:Choice><w:drawing>{TEXT_BOX}</w:drawing></mc:Choice><mc:Fallback>"
            f"<w:pict><v:oval><v:textbox>{TEXT_BOX}</v:textbox></v:oval></w:pict></mc:Fallback></mc:AlternateContent></w:r>",
            "Rules\nWear a helmet",
        ),
    ],
)
def test_read_word_returns_the_text_as_typed(read_text, paragraph, expected):
    assert read_text("a.docx", make_docx(f"<w:p>{paragraph}</w:p>")) == expected


@pytest.mark.parametrize("namespace", [NAMESPACES["w"], "http://purl.oclc.org/ooxml/wordprocessingml/main"])
def test_read_word_needs_only_the_main_namespace(read_text, namespace):
    body = f"<w:p>[Open]{make_run('secret', '<w:vanish/>')}</w:p>"
    assert read_text("a.docx", make_docx(body, {"w": namespace})) == "Open"


def test_read_word_reads_a_saved_document_with_its_header_and_table(read_text):
    document = docx.Document()
    document.add_paragraph("Holi").add_run("days").bold = True
    document.add_paragraph().add_run("secret").font.hidden = True
    document.add_table(1, 2).cell(0, 1).text = "25 days"
    document.sections[0].header.paragraphs[0].text = "Staff handbook"
    document.save(file := io.BytesIO())
    assert read_text("a.docx", file.getvalue()) == "Holidays\n25 days\nStaff handbook"


def test_read_word_returns_every_visible_note_once_without_markers(read_text):
    reference = '<w:r><w:rPr>{}</w:rPr><w:footnoteReference w:id="{}"/></w:r>'.format
    body = f"<w:p>[Body]{reference('', 1) * 2}{reference('<w:vanish/>', 2)}</w:p>"
    notes = '<w:footnote w:id="1"><w:p>[Note]</w:p></w:footnote><w:footnote w:id="2"><w:p>[secret]</w:p></w:footnote>'
    assert read_text("a.docx", make_docx(body, footnotes=notes)) == "Body\nNote"


def test_read_word_omits_text_hidden_directly_or_by_a_style(read_text):
    styles = (
        '<w:style w:styleId="Hidden"><w:rPr><w:vanish/></w:rPr></w:style>'
        '<w:style w:styleId="Answer"><w:basedOn w:val="Hidden"/></w:style>'
        '<w:style w:styleId="Normal"><w:basedOn w:val="Normal"/></w:style>'
    )
    visible = make_run("shown", '<w:vanish w:val="0"/>')
    styled = make_run("secret", '<w:rStyle w:val="Answer"/>')
    body = (
        f'<w:p><w:pPr><w:pStyle w:val="Normal"/><w:rPr><w:vanish/></w:rPr></w:pPr>[Question]{styled}</w:p>'
        f'<w:p><w:pPr><w:pStyle w:val="Answer"/></w:pPr>[secret]{visible}</w:p>'
    )
    assert read_text("a.docx", make_docx(body, styles=styles)) == "Question\nshown"


@pytest.mark.parametrize(
    ("make_body", "message"),
    [
        (lambda: "<w:p/>" * MAX_TAGS, "limit of 1,500,000 tags"),
        (lambda: " " * word.MAX_XML_BYTES, "limit of 50,000,000 bytes"),
        (lambda: "<w:ins>" * 300 + "</w:ins>" * 300, "Excessive depth in document: 256"),
    ],
)
def test_read_word_rejects_a_document_over_a_limit(read_text, make_body, message):
    with pytest.raises(InputError, match=message):
        read_text("a.docx", make_docx(make_body()))


@pytest.mark.parametrize(
    ("markup", "expected"),
    [
        ('<?xml version="1.0"?><html><head><script src="a"/><title/></head><body><p>a <b>b</b></p>', "a b"),
        ("<p><ruby>電<rp>(</rp><rt>でん</rt><rp>)</rp>車<rt>しゃ</rt></ruby>で", "電車で"),
        ("<p>Un<b>believ</b><!-- c -->able<table><td>a<td>b</table><o:p>c</o:p>", "Unbelievable\na\nb\nc"),
        ('<body hidden><p>a<i style="DISPLAY : none">b</i> c<p hidden>d', "a c"),
        ("<html><body>a</body></html><p>b", "a\nb"),
        ("<div>" * 2_000 + "a", "a"),
        ("<!-- only a comment -->", ""),
    ],
)
def test_read_html_returns_the_visible_text(read_text, markup, expected):
    assert read_text("a.xhtml", markup) == expected


@pytest.mark.parametrize(
    ("label", "codec", "text"),
    [("gb2312", "gbk", "朱镕基"), ("shift_jis", "cp932", "①髙橋"), ("iso-8859-1", "cp1252", "“€5”")],
)
def test_read_html_follows_whatwg_encoding_labels(read_text, label, codec, text):
    assert read_text("a.html", f'<meta charset="{label}"><p>{text}'.encode(codec)) == text


def test_read_html_rejects_deep_nesting_but_a_crawled_page_is_flattened(read_text):
    markup = "<p>start</p>" + "<div>" * 100_000 + "<script>c = a<b</script>end" + "</b>" * 100_000
    with pytest.raises(InputError, match=f"limit of {MAX_HTML_DEPTH:,}"):
        read_text("a.html", markup)
    assert parse_raw_text(markup) == "start\nend"


def test_read_html_reads_a_tag_with_many_attributes(read_text):
    attributes = " ".join(f"a{number}=1" for number in range(200_000))
    assert read_text("a.html", f"<p {attributes}>shown<p {attributes} hidden>secret") == "shown"


def test_read_html_rejects_too_many_tags(read_text):
    with pytest.raises(InputError, match="limit of 1,500,000 tags"):
        read_text("a.html", "<p>" * (MAX_TAGS + 1))


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (("COVID-", "19 is state-of-", "the-art"), "COVID-19 is state-of-the-art"),
        (("Franco-", "German, pages 2-", "4"), "Franco-German, pages 2-4"),
        (("manip-", "ulation, MANIP- ", "ULATION"), "manip\u00ad\u00adulation, MANIP\u00ad\u00adULATION"),
        (("Long-term or long-", "term"), "Long-term or long-term"),
        (("fine-tun-", "ing is tuning"), "fine-tuning is tuning"),
        (("a dash -", "then text"), "a dash -\nthen text"),
    ],
)
def test_read_pdf_joins_words_that_span_two_lines(read_text, lines, expected):
    assert read_text("a.pdf", make_pdf(draw_lines(*lines), draw_lines("Bees fly."))) == f"{expected}\n\nBees fly."


def test_bm25_finds_hyphenated_words_and_compounds_of_a_pdf(tmp_path, tiny_encoder):
    (path := tmp_path / "a.pdf").write_bytes(make_pdf(draw_lines("manip-", "ulation of well-", "known COVID-", "19")))
    build_index(path, tmp_path / "index", encoder=tiny_encoder)
    with BM25Searcher(tmp_path / "index") as searcher:
        for query in ("manipulation", "well-known", "known", "COVID"):
            assert [hit.docid for hit in searcher.search(query)] == ["a.pdf"], query


def test_read_pdf_expands_ligatures(read_text):
    assert read_text("a.pdf", make_pdf(draw_lines(r"\256le"))) == "file"  # 0o256 is "fi" in StandardEncoding.


def test_read_pdf_appends_the_values_of_form_fields(read_text):
    fields = "<</T(a)/FT/Tx/V(burst pipe)>><</T(b)/FT/Ch/V[(red)(blue)]>><</T(c)/FT/Btn/V/Off>><</T(d)/FT/Tx>>"
    pdf = make_pdf(draw_lines("Cause:"), catalog=f"/AcroForm<</Fields[{fields}]>>")
    assert read_text("a.pdf", pdf).split("\n\n") == ["Cause:", "burst pipe", "red", "blue"]


def test_read_pdf_is_thread_safe(read_text):
    texts = [f"Page {number}" for number in range(64)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda text: read_text(f"{text}.pdf", make_pdf(draw_lines(text))), texts)) == texts


def test_read_pdf_decrypts_only_a_file_that_needs_no_password(read_text):
    def make_encrypted_pdf(password):
        writer = pypdf.PdfWriter(io.BytesIO(make_pdf(draw_lines("Cranes lift."))))
        writer.encrypt(password, "owner", algorithm="AES-128")
        return writer.write(io.BytesIO())[1].getvalue()

    assert read_text("a.pdf", make_encrypted_pdf("")) == "Cranes lift."
    with pytest.raises(InputError, match="not been decrypted"):
        read_text("a.pdf", make_encrypted_pdf("password"))


def test_read_pdf_rejects_a_scan(read_text):
    with pytest.raises(InputError, match="Run OCR"):
        read_text("a.pdf", make_pdf("/Image Do"))


def test_read_pdf_reads_a_form_xobject_that_draws_itself(read_text):
    assert read_text("a.pdf", make_pdf("/Form Do /Absent Do", form_content=draw_lines("Logo") + " /Form Do")) == "Logo"


@pytest.mark.parametrize("page_content", [" " * 4_000, "/Form Do " * 4], ids=["pages", "repeated form"])
def test_read_pdf_rejects_content_over_the_decompressed_size_limit(read_text, monkeypatch, page_content):
    monkeypatch.setattr("colbert_pyserini.readers.pdf.MAX_CONTENT_BYTES", 10_000)
    assert read_text("a.pdf", make_pdf(*[page_content] * 2, form_content=" " * 1_000)) == ""
    with pytest.raises(InputError, match="decompress to over the limit of 10,000 bytes"):
        read_text("a.pdf", make_pdf(*[page_content] * 3, form_content=" " * 1_000))


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.pdf", b""), ("a.docx", b""), ("a.html", b""), ("a.pdf", make_pdf("")), ("a.docx", make_docx("<w:p/>"))],
    ids=["0-byte PDF", "0-byte Word", "0-byte HTML", "blank PDF", "blank Word"],
)
def test_read_document_returns_empty_text_for_an_empty_document(read_text, name, content):
    assert read_text(name, content) == ""


def test_read_document_names_the_missing_extra(read_text, monkeypatch):
    monkeypatch.setitem(sys.modules, "pypdf", None)
    monkeypatch.delitem(sys.modules, "colbert_pyserini.readers.pdf", raising=False)
    with pytest.raises(InputError, match=r"colbert-pyserini\[documents\]"):
        read_text("a.pdf", make_pdf(""))
