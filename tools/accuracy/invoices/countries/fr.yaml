locale: fr_FR
currency: EUR
tax_rates: [20, 5.5]
colon: "\u00a0: "
money_formats: ["{} €", "{} €", "{} EUR"]
date_formats: [dd/MM/y, dd/MM/y, d MMMM y, d MMM y]
invoice_numbers: ["FA{year}-####", "F-{year}-0###", "FC00####"]
order_numbers: ["BC-#####", "CDE{year}###", "CF0####"]
tax_ids: ["FR## 4## ### ###", "FR##8########"]
# The RIB key of a French account is valid whenever the IBAN's own check digits come to 76.
accounts: ["FR76 1### #### #### #### #### ###"]
phones: ["01 99 00 ## ##", "+33 4 65 71 ## ##"]
banks: ["Banque du Val d'Ambre, BIC BVAMFRPP", "Crédit des Trois Rives, BIC CTRVFR2L"]
registrations: ["Capital social de 5# 000 €", "Code APE 4666Z"]
names: [Delorme, Beauvallon, Lefèvre & Roche, Montclair, Carrère, Valmorin, Aubépine, Kervadec]
vendors: ["{} Bureautique SARL", "{} Équipements SAS", "{} Informatique SA"]
customers: ["Transports {} SAS", "Cabinet {}", "{} Industrie SA", "Boulangerie {} EURL"]
streets: ["1#, rue des Tanneurs", "2# avenue Jean Jaurès", "ZA des Peupliers, 4# allée du Parc"]
towns: [69007 Lyon, 44200 Nantes, 59000 Lille, 31100 Toulouse]
units: {piece: pce, box: carton, hour: h, length: m}
goods:
  paper: Papier A4 blanc, 80 g
  toner: "Cartouche de toner TK-5##"
  cable: Câble réseau catégorie 6
  monitor: "Écran 27 pouces V###"
  chair: "Fauteuil de bureau E## avec dossier en résille, soutien lombaire réglable et roulettes pour sol dur"
  lamp: "Lampe de bureau LED L###"
  folders: Classeurs à levier
  fitting: Main-d'œuvre, pose sur site
  support: Maintenance préventive des postes de travail, y compris les mises à jour et le contrôle des sauvegardes
  training: Formation des utilisateurs
  book: Livre « La sécurité au bureau »
labels:
  title: [FACTURE, Facture]
  number: [Facture n°, N° de facture, Numéro de facture, Numéro]
  date: [Date de facture, Date, Date d'émission, Date de facturation]
  due: [Date d'échéance, Échéance, Date limite de paiement]
  order: [N° de commande, Bon de commande, Votre commande, Réf. commande]
  customer_number: [Code client, N° client]
  delivery: [Date de livraison, Livré le]
  vendor: [Émetteur, Vendeur, Fournisseur]
  customer: [Facturé à, Client, Adresse de facturation, Destinataire]
  ship_to: [Adresse de livraison, Livré à]
  tax_id: [N° TVA intracommunautaire, TVA intracom., N° TVA]
  customer_tax_id: [N° TVA client, Votre n° de TVA]
  phone: [Tél., Téléphone]
  account: [IBAN]
  position: [N°, Ligne]
  article: [Réf., Référence]
  description: [Désignation, Description, Libellé]
  quantity: [Qté, Quantité]
  unit: [Unité, U.]
  unit_price: [P.U. HT, Prix unitaire HT, Prix unit.]
  tax_rate: [TVA, "% TVA"]
  amount: [Montant HT, Total HT]
  subtotal: [Total HT, Sous-total HT, Total hors taxes, Net HT]
  tax: ["TVA {rate} %", "TVA à {rate} %", "Montant TVA ({rate} %)"]
  tax_total: [Total TVA]
  total: [Total TTC, Montant TTC, Montant total TTC]
  prepaid: [Acompte versé, Déjà réglé]
  balance: [Net à payer, Reste à payer, Solde dû]
  carried: [Report, Sous-total reporté]
  page: ["Page {page} sur {pages}", "Page {page}/{pages}"]
  subject: ["Facture n° {number} du {date}", "Objet : facture {number} du {date}"]
  opening: ["Madame, Monsieur, veuillez trouver ci-dessous le détail de nos fournitures et prestations."]
  order_sentence: ["Cette facture fait suite à votre commande n° {order}.", "Selon bon de commande {order}."]
  due_sentence: ["À régler par virement au plus tard le {due}.", "En votre aimable règlement avant le {due}."]
  terms_sentence: ["Paiement à {days} jours, sans escompte.", "Conditions de règlement : {days} jours nets"]
  closing: ["Indemnité forfaitaire pour frais de recouvrement en cas de retard : 40 €.", Cordialement]
