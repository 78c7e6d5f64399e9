import java.nio.file.Path;
import java.util.Random;
import org.apache.lucene.document.*;
import org.apache.lucene.index.*;
import org.apache.lucene.search.*;
import org.apache.lucene.store.MMapDirectory;
import org.apache.lucene.util.BytesRef;

/** Lookups FOLDER write | read PASSES: finds documents by key in Lucene, and prints the seconds of each pass. */
class Lookups {
    static final int DOCUMENTS = 2_000_000;

    static String key(long document) {
        return Long.toHexString(document * 0x9e3779b97f4a7c15L);
    }

    static void write(MMapDirectory folder, Random draw) throws Exception {
        try (var index = new IndexWriter(folder, new IndexWriterConfig().setRAMBufferSizeMB(256))) {
            for (int i = 0; i < DOCUMENTS; i++) {
                var document = new Document();
                var value = new byte[128];
                draw.nextBytes(value);
                document.add(new StringField("key", key(i), Field.Store.NO));
                document.add(new BinaryDocValuesField("value", new BytesRef(value)));
                index.addDocument(document);
            }
            index.forceMerge(1);
        }
    }

    public static void main(String[] words) throws Exception {
        var folder = new MMapDirectory(Path.of(words[0]));
        var draw = new Random(1);
        if (words[1].equals("write")) {
            write(folder, draw);
            return;
        }
        var reader = DirectoryReader.open(folder);
        var searcher = new IndexSearcher(reader);
        for (int pass = Integer.parseInt(words[2]); pass > 0; pass--) {
            long began = System.nanoTime();
            for (int i = 0; i < 150_000; i++) {
                var query = new TermQuery(new Term("key", key(draw.nextInt(DOCUMENTS))));
                var values = reader.leaves().get(0).reader().getBinaryDocValues("value");
                values.advanceExact(searcher.search(query, 1).scoreDocs[0].doc);
                values.binaryValue();
            }
            System.out.println((System.nanoTime() - began) / 1e9);
        }
    }
}
